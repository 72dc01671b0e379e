import os, numpy as np
from tests.support.precision import *
def test_same(stages):
    loud=np.ones(16,np.float32); loud[3]=40
    x=normal(48,32); x[:,5]*=60
    subs=[Subject(stages,mlp(),{"h0":x}),Subject(stages,residual_net(loud),{"x":normal(24,16,8,8)}),Subject(stages,attention(-np.inf),padded_rows(28)),
      Subject(stages,mlp(),{"h0":x},tolerance={"max_relative_error":0.006,"min_quantized_share":0.1})]
    with open(os.environ["SAME"],"w") as f:
        for s in subs:
            for p,d in (("fp32","tensorrt"),("fp16","tensorrt"),("int8","tensorrt"),("int8","onnxruntime"),("fp8","tensorrt")):
                l=s.lower(p,d); print(p,d,l.artifact.digest,l.info,s.metrics(l),file=f)
            print(s.diagnose(s.lower("int8"),"int8"),file=f)
