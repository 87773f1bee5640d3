"""The routers, and the product that gives them their logits."""
