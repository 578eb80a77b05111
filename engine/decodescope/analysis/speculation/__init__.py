"""What the drafts achieved, and whether they paid."""
