"""These rules report compile failures other than graph breaks."""
