"""The precision profiler, which compares a recorded step with the same step in float32."""
