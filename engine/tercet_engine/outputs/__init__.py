"""From generated tokens to text: detokenizing, stop strings and repetition."""
