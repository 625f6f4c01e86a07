"""The engine, which runs all searches of a process together on shared workers, and the session that owns it."""
