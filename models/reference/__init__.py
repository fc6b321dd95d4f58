"""A compact camera-only detector and planner that learns from published labels, after VR-Drive.

Every tensor of a training step has a fixed shape, and no step reads one on the host or copies one from it. So a step
can be captured in a CUDA graph. Keep it so: no `.item()`, no boolean or list indices, no `torch.tensor(...)`.
"""
