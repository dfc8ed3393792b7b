"""What a process needs to send work and take results: futures, snapshots and keys."""
