<mujoco model="crawler">
  <option timestep="0.01"/>
  <default>
    <joint axis="0 1 0" range="-60 60" damping="0.4" armature="0.02"/>
    <geom type="capsule" size="0.025" conaffinity="0" rgba="0.9 0.55 0.2 1"/>
    <motor ctrlrange="-1 1" gear="14"/>
  </default>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.75 0.85 0.95" rgb2="1 1 1" width="32" height="32"/>
    <texture name="squares" type="2d" builtin="checker" rgb1="0.85 0.87 0.9" rgb2="0.7 0.73 0.78" width="64" height="64"/>
    <material name="squares" texture="squares" texuniform="true"/>
  </asset>
  <visual><quality shadowsize="0" offsamples="0"/><headlight ambient="0.5 0.5 0.5"/></visual>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" material="squares" rgba="1 1 1 1"/>
    <body name="torso" pos="0 0 0.33">
      <camera name="side" mode="trackcom" pos="0 -1.6 0.25" xyaxes="1 0 0 0 0.2 1"/>
      <joint name="x" type="slide" axis="1 0 0" limited="false" damping="0" armature="0"/>
      <joint name="z" type="slide" axis="0 0 1" limited="false" damping="0" armature="0"/>
      <joint name="pitch" limited="false" damping="0" armature="0"/>
      <geom fromto="-0.25 0 0 0.25 0 0" size="0.04" rgba="0.2 0.4 0.8 1"/>
      <body pos="0.25 0 0">
        <joint name="front_hip"/>
        <geom fromto="0 0 0 0.04 0 -0.15"/>
        <body pos="0.04 0 -0.15"><joint name="front_knee"/><geom fromto="0 0 0 -0.04 0 -0.15"/></body>
      </body>
      <body pos="-0.25 0 0">
        <joint name="back_hip"/>
        <geom fromto="0 0 0 -0.04 0 -0.15"/>
        <body pos="-0.04 0 -0.15"><joint name="back_knee"/><geom fromto="0 0 0 0.04 0 -0.15"/></body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="front_hip" joint="front_hip"/>
    <motor name="front_knee" joint="front_knee"/>
    <motor name="back_hip" joint="back_hip"/>
    <motor name="back_knee" joint="back_knee"/>
  </actuator>
</mujoco>
