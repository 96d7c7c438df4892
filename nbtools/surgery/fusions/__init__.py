"""Surgeries that replace several nodes with one."""
