"""What reviewers do to tracks, how that carries over to other labels of the same log, and what to review first."""
