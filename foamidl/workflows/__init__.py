"""What each command does: orchestration, with no maths."""
