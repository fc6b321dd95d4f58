# splatlabel's settings for every run: see docs/settings.md.
compute:
  runner: ray
