"""Tables in, a plan out."""
