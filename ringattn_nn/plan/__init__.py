"""Layouts, masks and ring schedules: integer arithmetic that needs no other rank."""
