"""The order of samples, the cursor into it, and a loader that resumes from a cursor."""
