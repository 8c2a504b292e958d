version: v2
lint:
  use: [STANDARD]
breaking:
  use: [FILE]
  # Release 0.2.0 had no go_package.
  except: [FILE_SAME_GO_PACKAGE]
