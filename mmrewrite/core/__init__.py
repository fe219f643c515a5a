"""Rules, registries, selection and reports. Nothing here imports torch."""
