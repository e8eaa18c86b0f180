cc = meson.get_compiler('c')

# One copy of Cython's memoryview support, shared by all modules.
cyutility = custom_target(
  output: '_cyutility.c',
  command: [meson.get_compiler('cython').cmd_array(), '--generate-shared=@OUTPUT@'],
)
cython_args = [
  '--shared=lsscov._kernels._cyutility',
  '-X', 'boundscheck=False,wraparound=False,cdivision=True,initializedcheck=False',
]
# errno prevents vectorisation of sqrt, and trapping math that of conditional selects.
c_args = ['-fno-math-errno', '-fno-trapping-math', '-ffp-contract=fast']
# The kernels rely on `cdef inline` to fold constant arguments and keep vectors in registers.
c_args += '-DCYTHON_INLINE=__attribute__((always_inline)) inline'
c_args += '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION'
module = {
  'limited_api': '3.14',
  'subdir': 'lsscov/_kernels',
  'install': true,
  'dependencies': [cc.find_library('m', required: false), dependency('numpy')],
}

py.extension_module('_cyutility', cyutility, kwargs: module)

foreach name : ['cpu', 'formatting', 'lapack', 'ordering', 'quadrature', 'spline', 'text', 'wishart_blas']
  py.extension_module(name, name + '.pyx', cython_args: cython_args, c_args: c_args, kwargs: module)
endforeach

# These kernels are built once for each instruction set; simd.py selects one at run time.
instruction_sets = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': ['-mavx2', '-mfma'],
    'avx512': ['-mavx512f', '-mavx512dq', '-mavx512vl', '-mfma', '-mprefer-vector-width=512'],
  }
endif
foreach name : ['annuli', 'bessel', 'cdm', 'chi2', 'digest', 'discs', 'gram', 'grid', 'projection', 'regression', 'special', 'streaming', 'wishart']
  foreach level, flags : instruction_sets
    variant = name + '_' + level
    py.extension_module(
      variant, name + '.pyx',
      cython_args: cython_args + ['--module-name', 'lsscov._kernels.' + variant],
      c_args: c_args + flags,
      kwargs: module,
    )
  endforeach
endforeach
