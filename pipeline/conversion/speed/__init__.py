"""How fast an artifact is, alone and against the same model in fp32."""
