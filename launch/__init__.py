"""Trainers, containers and process supervision."""
