<!-- A µRTS map with short games: two workers with a resource pile between them. -->
<rts.PhysicalGameState width="3" height="2">
  <terrain>
    000
    000
  </terrain>
  <players>
    <rts.Player ID="0" resources="0"/>
    <rts.Player ID="1" resources="0"/>
  </players>
  <units>
    <rts.units.Unit type="Resource" ID="0" player="-1" x="1" y="0" resources="2" hitpoints="1"/>
    <rts.units.Unit type="Worker" ID="1" player="0" x="0" y="0" resources="0" hitpoints="1"/>
    <rts.units.Unit type="Worker" ID="2" player="1" x="2" y="0" resources="0" hitpoints="1"/>
  </units>
</rts.PhysicalGameState>
