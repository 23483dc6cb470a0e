"""Masks, placements, schedules and their costs: arithmetic that needs no kernel and no other rank."""
