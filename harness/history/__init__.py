"""Many runs together: finding them, comparing them, and exporting them. None of it needs torch."""
