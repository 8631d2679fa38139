version: 1
name: built
environment:
  python: null
  torch: auto
  packages: []
  type: venv
  installer: pip
provider:
  type: remote
  model: tiny:latest
  base_url: http://127.0.0.1:38771/v1
  api_key: null
server:
  host: 127.0.0.1
  port: 0
  api_key: null
