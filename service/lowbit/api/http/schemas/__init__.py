"""Request and reply bodies, as the OpenAPI document shows them."""
