"""Rules about failures other than graph breaks."""
