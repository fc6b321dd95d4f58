"""A plan's parts: what its logs share, which of them are new, and the job that labels one."""
