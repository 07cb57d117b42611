"""What every other part needs: findings, identity, patching, error isolation and the clock."""
