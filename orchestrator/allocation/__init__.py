"""What happens inside one allocation."""
