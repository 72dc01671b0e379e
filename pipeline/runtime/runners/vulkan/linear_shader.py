"""The WGSL of the linear kernel."""

from functools import cache

_LANES = 32
_TILE_QUADS = 2  # a quad is four columns: two texels side by side
GROUP_COLUMNS = 4 * _TILE_QUADS * _LANES


@cache
def linear_shader(tile_rows: int, int8_weights: bool, number: str) -> str:
    """Each invocation keeps a tile of the output in registers, so a load serves many products.

    The tile is written out statement by statement: drivers keep an array that a loop indexes in memory.
    """
    rows, quads = range(tile_rows), range(_TILE_QUADS)
    tile = [(r, q) for r in rows for q in quads]
    lines = "\n".join

    def load_weights(q: int) -> str:
        centre = f" - zero{q}" if int8_weights else ""
        return f"""
        let left{q} = texel(at + pairs{q}.x);
        let right{q} = texel(at + pairs{q}.y);
        let even{q} = vec4(left{q}.xy, right{q}.xy){centre};
        let odd{q} = vec4(left{q}.zw, right{q}.zw){centre};"""

    def accumulate(r: int) -> str:
        return f"""
        let even_x{r} = Number(x[row{r} + k] - s.x_zero);
        let odd_x{r} = select(Number(0), Number(x[row{r} + next] - s.x_zero), next != k);
        {lines(f"sum{r}_{q} += even_x{r} * even{q} + odd_x{r} * odd{q};" for q in quads)}"""

    def locate_row(r: int) -> str:
        return f"let row{r} = (x_rows + min(first_row + {r}u, s.rows - 1u)) * s.depth;"

    def locate_quad(q: int) -> str:
        return f"""
    let pairs{q} = min(first_column / 2u + vec2({2 * q}u, {2 * q + 1}u), vec2(texel_width - 1u));
    let zero{q} = zero_points(first_column + {4 * q}u);"""

    if int8_weights:
        stored = "i32"
        decode = "vec4<Number>((vec4(weights[at]) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u))"
    else:
        stored, decode = "vec4f", "weights[at]"

    return f"""
alias Number = {number};
struct Settings {{
    rows: u32, depth: u32, width: u32, products: u32,
    batch: u32, products_per_input: u32, row_tiles: u32, column_groups: u32,
    bias_batch: u32, bias_rows: u32, bias_width: u32,
    x_scale: f32, x_zero: f32,
}}
@group(0) @binding(0) var<uniform> s: Settings;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weights: array<{stored}>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read> columns: array<vec2f>;  // scale and zero point
@group(0) @binding(5) var<storage, read_write> y: array<f32>;

fn texel(at: u32) -> vec4<Number> {{ return {decode}; }}

fn zero_points(column: u32) -> vec4<Number> {{
    let c = min(column + vec4(0u, 1u, 2u, 3u), vec4(s.width - 1u));
    return vec4<Number>(vec4(columns[c.x].y, columns[c.y].y, columns[c.z].y, columns[c.w].y));
}}

fn store(product: u32, row: u32, column: u32, sum: f32) {{
    let h = row % s.bias_rows;
    let w = min(column, s.bias_width - 1u);
    let tile_row = (product % s.bias_batch) * ((s.bias_rows + 1u) / 2u) + h / 2u;
    let added = bias[4u * (tile_row * ((s.bias_width + 1u) / 2u) + w / 2u) + 2u * (h % 2u) + w % 2u];
    y[(product * s.rows + row) * s.width + column] = sum * (s.x_scale * columns[column].x) + added;
}}

@compute @workgroup_size({_LANES})
fn main(place: Place) {{
    let group = group_index(place);
    let product = group / (s.column_groups * s.row_tiles);
    let first_row = group / s.column_groups % s.row_tiles * {tile_rows}u;
    let first_column = (group % s.column_groups * {_LANES}u + place.lane) * {4 * _TILE_QUADS}u;
    if product >= s.products || first_column >= s.width {{ return; }}

    // A tile that hangs over an edge reads the last row or column again, and stores nothing there.
    let texel_width = (s.width + 1u) / 2u;
    let x_rows = product / s.products_per_input * s.rows;
    {lines(map(locate_row, rows))}
    {lines(map(locate_quad, quads))}
    {lines(f"var sum{r}_{q} = vec4<Number>();" for r, q in tile)}

    var at = product % s.batch * ((s.depth + 1u) / 2u) * texel_width;
    for (var k = 0u; k < s.depth; k += 2u) {{
        let next = min(k + 1u, s.depth - 1u);
        {lines(map(load_weights, quads))}
        {lines(map(accumulate, rows))}
        at += texel_width;
    }}

    var sums = array({", ".join(f"vec4f(sum{r}_{q})" for r, q in tile)});
    for (var r = 0u; r < min({tile_rows}u, s.rows - first_row); r++) {{
        for (var c = 0u; c < min({4 * _TILE_QUADS}u, s.width - first_column); c++) {{
            store(product, first_row + r, first_column + c, sums[r * {_TILE_QUADS}u + c / 4u][c % 4u]);
        }}
    }}
}}"""
