"""The HTTP front end: probes, metrics and the console. It only reads."""
