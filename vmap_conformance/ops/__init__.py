"""The things under test: OpInfos and the callables of users."""
