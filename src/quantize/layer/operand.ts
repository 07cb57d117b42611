// One side of a product: a matrix, cut into lines along the dimension that is summed over.
import type { Kernels } from "../../numeric/kernels";
import { asTensor, type Matrix, pickColumns, pickRows } from "../../numeric/matrix";
import { scan } from "../../numeric/scan";
import type { Recipe } from "../recipe";
import { scalerFor } from "../scaler";
import { bandOf, type PeakTable, survey } from "../survey";
import { drawLines } from "./sample";

const silent = () => {};

/** A matrix with what is known of all of it, which both products that use it share. */
export class Source {
  readonly rowEnergy: Float64Array;
  readonly columnEnergy: Float64Array;
  readonly amax: number;
  private tileTable?: PeakTable;

  /** `wholeAmax` is that of the tensor from which the matrix was sampled. */
  constructor(
    readonly matrix: Matrix,
    wholeAmax = 0,
  ) {
    const { rows, columns, values } = matrix;
    const [byRow, byColumn] = [new Float64Array(rows), new Float64Array(columns)];
    let largestSquare = 0;
    for (let row = 0, at = 0; row < rows; row++) {
      let energy = 0;
      for (let column = 0; column < columns; column++, at++) {
        const square = (values[at] as number) * (values[at] as number);
        energy += square;
        byColumn[column] = (byColumn[column] as number) + square;
        if (square > largestSquare) largestSquare = square;
      }
      byRow[row] = energy;
    }
    [this.rowEnergy, this.columnEnergy] = [byRow, byColumn];
    const allFinite = byRow.every(Number.isFinite);
    this.amax = allFinite ? Math.max(Math.sqrt(largestSquare), wholeAmax) : NaN;
  }

  tiles(kernels: Kernels, recipe: Recipe): PeakTable {
    this.tileTable ??= survey(kernels, asTensor(this.matrix), [recipe], "keep", silent).tables.get(
      "tile",
    );
    return this.tileTable as PeakTable;
  }
}

export type Along = "rows" | "columns";

/** Some of a source's lines, each with the number of lines that it stands for. */
export class Lines {
  readonly exact: Matrix;
  readonly weights: number[];
  private readonly chosen: number[];

  constructor(
    private readonly source: Source,
    private readonly along: Along,
    count: number,
  ) {
    const drawn = drawLines(along === "rows" ? source.rowEnergy : source.columnEnergy, count);
    this.chosen = drawn.lines;
    this.weights = drawn.weights;
    this.exact = (along === "rows" ? pickRows : pickColumns)(source.matrix, drawn.lines);
  }

  /** The lines as they read back after the recipe, with the scales of the whole source. */
  restored(kernels: Kernels, recipe: Recipe): Matrix {
    const tensor = asTensor(this.exact);
    const kind = recipe.scaling?.grain.kind;
    const tables =
      kind === "row" ? survey(kernels, tensor, [recipe], "keep", silent).tables : new Map();
    if (kind === "tile") tables.set(kind, this.tilesByLine(this.source.tiles(kernels, recipe)));
    const scaler = scalerFor(kernels, recipe, { tensor, amax: this.source.amax, tables });

    const values = new Float32Array(this.exact.values.length);
    for (const chunk of scan(kernels, tensor, silent)) {
      values.set(
        kernels.quantizer.quantize(recipe, chunk, scaler.scalesOf(chunk)).restored,
        chunk.start,
      );
    }
    return { ...this.exact, values };
  }

  /** Makes each line a band of its own, holding the peaks of the tiles that it crosses. */
  private tilesByLine(tiles: PeakTable): PeakTable {
    const { width } = tiles;
    const across = tiles.peaks.length / tiles.ends.length;
    const perLine = Math.ceil(this.exact.columns / width);
    const peaks = Float32Array.from({ length: this.chosen.length * perLine }, (_, at) => {
      const [line, run] = [this.chosen[Math.floor(at / perLine)] as number, at % perLine];
      const tile =
        this.along === "rows"
          ? bandOf(tiles, line) * across + run
          : run * across + Math.floor(line / width);
      return tiles.peaks[tile] as number;
    });
    return { ends: this.chosen.map((_, line) => line + 1), width, peaks };
  }
}
