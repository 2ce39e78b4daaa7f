"""`quantcheck llama`: a real checkpoint in bfloat16, in FP8, and in FP8 with fused attention."""
