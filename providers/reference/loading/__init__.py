"""From a model's folder to a model that is ready to run."""
