"""The round, without Flower: who is there, the plan, the outcome and what follows from it."""
