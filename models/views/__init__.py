"""What a camera sees of points and boxes, and what another camera would. Labeling uses none of it."""
