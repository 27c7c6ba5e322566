//! Copying between strided layouts in memory.

/// One axis of a copy, with its strides in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub(super) len: usize,
    pub(super) from: usize,
    pub(super) to: usize,
}

pub(super) fn axes(lens: &[usize], from: &[usize], to: &[usize]) -> Vec<Axis> {
    (0..lens.len()).map(|axis| Axis { len: lens[axis], from: from[axis], to: to[axis] }).collect()
}

/// Calls `visit` with the two offsets of every index of `axes`, the last axis fastest.
pub(super) fn for_each_offset<E>(
    axes: &[Axis],
    (from, to): (usize, usize),
    visit: &mut impl FnMut(usize, usize) -> Result<(), E>,
) -> Result<(), E> {
    match axes {
        [] => visit(from, to),
        [axis, inner @ ..] => (0..axis.len).try_for_each(|i| {
            for_each_offset(inner, (from + i * axis.from, to + i * axis.to), visit)
        }),
    }
}

/// Drops the axes of one element, and moves those that are contiguous on both sides into the run's length.
pub(super) fn simplify(axes: &mut Vec<Axis>, mut run: usize) -> usize {
    axes.retain(|axis| axis.len != 1);
    while let Some(axis) = axes.pop_if(|axis| axis.from == run && axis.to == run) {
        run *= axis.len;
    }
    run
}

/// Copies every unit of `unit` bytes from its place in `input` to its place in `output`.
pub(super) fn copy(input: &[u8], output: &mut [u8], mut axes: Vec<Axis>, unit: usize) {
    let run = simplify(&mut axes, unit);
    let single = Axis { len: 1, from: run, to: run };
    let along = axes.pop().unwrap_or(single);
    let closest =
        (0..axes.len()).filter(|&a| axes[a].from < along.from).min_by_key(|&a| axes[a].from);
    let across = closest.map_or(single, |axis| axes.remove(axis));
    let plane = match run {
        1 => copy_plane::<1>,
        2 => copy_plane::<2>,
        4 => copy_plane::<4>,
        8 => copy_plane::<8>,
        _ => copy_runs,
    };
    let Ok(()) = for_each_offset::<std::convert::Infallible>(&axes, (0, 0), &mut |from, to| {
        plane(&input[from..], &mut output[to..], across, along, run);
        Ok(())
    });
}

#[inline(always)]
fn copy_runs(input: &[u8], output: &mut [u8], across: Axis, along: Axis, run: usize) {
    for i in 0..across.len {
        for j in 0..along.len {
            let (from, to) = (i * across.from + j * along.from, i * across.to + j * along.to);
            output[to..to + run].copy_from_slice(&input[from..from + run]);
        }
    }
}

/// The side of the squares that a transpose goes by, so that both sides use whole cache lines.
const SIDE: usize = 32;

type Square<const N: usize> = [[u8; N]; SIDE * SIDE];

fn copy_plane<const N: usize>(
    input: &[u8],
    output: &mut [u8],
    across: Axis,
    along: Axis,
    _: usize,
) {
    let transposes = across.from == N && along.to == N;
    // Made only if there is a square, since a plane can be tiny and there can be many.
    let mut work = None;
    for i in (0..across.len).step_by(SIDE) {
        for j in (0..along.len).step_by(SIDE) {
            let input = &input[i * across.from + j * along.from..];
            let output = &mut output[i * across.to + j * along.to..];
            let (rows, columns) = (SIDE.min(across.len - i), SIDE.min(along.len - j));
            if transposes && rows == SIDE && columns == SIDE {
                #[allow(
                    clippy::unnecessary_lazy_evaluations,
                    reason = "clearing it for each square is slow"
                )]
                let work = work.get_or_insert_with(|| [[[0; N]; SIDE * SIDE]; 2]);
                transpose_square::<N>(input, along.from, output, across.to, work);
            } else {
                copy_runs(
                    input,
                    output,
                    Axis { len: rows, ..across },
                    Axis { len: columns, ..along },
                    N,
                );
            }
        }
    }
}

/// Transposes by interleaving the upper and lower halves of the rows, which the compiler turns into vector
/// shuffles. Each round rotates an element's index by one bit, so log2(SIDE) rounds swap row and column.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn transpose_square<const N: usize>(
    input: &[u8],
    input_stride: usize,
    output: &mut [u8],
    output_stride: usize,
    work: &mut [Square<N>; 2],
) {
    #[inline(always)]
    fn interleave<T: Copy>(from: &[T; SIDE * SIDE], to: &mut [T; SIDE * SIDE]) {
        for i in 0..SIDE * SIDE / 2 {
            to[2 * i] = from[i];
            to[2 * i + 1] = from[i + SIDE * SIDE / 2];
        }
    }

    let [a, b] = work;
    for (index, row) in a.chunks_exact_mut(SIDE).enumerate() {
        row.as_flattened_mut().copy_from_slice(&input[index * input_stride..][..SIDE * N]);
    }
    for _ in 0..2 {
        interleave(a, b);
        interleave(b, a);
    }
    interleave(a, b);
    for (index, row) in b.chunks_exact(SIDE).enumerate() {
        output[index * output_stride..][..SIDE * N].copy_from_slice(row.as_flattened());
    }
}
