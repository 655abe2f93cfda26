"""Where records are kept. Each reader yields `RawRecord`s, and holds few of them in memory."""
