repo:
  namespace: pinion
  api: v2.0
