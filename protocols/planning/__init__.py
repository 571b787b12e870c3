"""From a protocol to its plan, and the hashes that hold it fixed."""
