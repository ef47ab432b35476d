"""These modules turn stored pictures and features into what a model takes."""
