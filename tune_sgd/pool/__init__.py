"""A group of replicas: starting, calling and replacing them. Only one launcher needs Ray."""
