"""The HTTP transport: connections, middleware, routes and the tensor wire format."""
