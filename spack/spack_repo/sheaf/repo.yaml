repo:
  namespace: sheaf
  api: v2.2
