"""From logits to tokens: the programs that draw, the state of each slot, and the calls between them."""
