"""Membership, assignment, handover and leader election."""
