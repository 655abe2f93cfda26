"""Drafting, the budget that shares out verification, and the policy that sets it."""
