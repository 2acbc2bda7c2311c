version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  # Methods return resources, and services that forward a call share its messages.
  except:
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use:
    - FILE
