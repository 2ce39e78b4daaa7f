self-hosted-runner:
  labels: [sm89, sm90, sm100, gfx942]
