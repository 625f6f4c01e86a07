"""smarttune"""
