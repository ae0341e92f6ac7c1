"""Shared by the black-box tests. They reach agsh only as its users do."""
