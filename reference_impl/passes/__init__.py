"""Graph passes: `training` on a traced step, and `inference` inside Inductor."""
