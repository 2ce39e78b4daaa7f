"""`quantcheck.audit`: a whole model or a checkpoint, judged layer by layer."""
