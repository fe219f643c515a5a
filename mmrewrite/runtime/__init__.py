"""Run a deployment with NumPy and the backend's own package."""
